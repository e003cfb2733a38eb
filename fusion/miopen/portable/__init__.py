"""The code that touches libMIOpen. It needs only Python 3.8 and its standard library.

The probe sends this package's source to wherever MIOpen is installed, so it imports nothing else of ours.
"""
