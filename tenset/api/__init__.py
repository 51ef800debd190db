"""The Python API that `tenset` exports: thin, stable types over the packages below.

Importing one of these modules never imports TVM. Members that start with an underscore are shared
within this package, and are no part of the API.
"""
