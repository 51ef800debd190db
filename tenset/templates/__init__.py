"""All of AutoTVM. Only api/seam.py and the table of public names reach into it.

Start at strategy.py for `tune --tuner`, and at template.py and tuner.py for the Python API.
"""
