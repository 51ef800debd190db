"""Schedules with knobs, as AutoTVM had them, and the tuners that search their spaces."""
