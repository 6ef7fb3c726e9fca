"""Turns flags, files and presets into the settings of a run.

1. `sources.py` reads each source once, into a layer of checked options (`options.py`).
2. `final_values.py` merges the layers in a stated order. A flag's final value is decided there.
   `recipes.py` adds a layer from the task itself, once the environment is made.
3. `resolver.py` builds the algorithm's settings from those values, and refuses idle flags.

`aliases.py` lists the other names under which a setting can be given, such as baselines' own.
"""
