"""Faster forms of the Fetch and Hand tasks of gymnasium-robotics, which give the same bits.

The library spends half of a step in Python, mostly on finding joints by their names. The mixins
here find them once. They leave the physics alone, and repeat the library's arithmetic in its order.
"""
