"""Digit recognition under salt-and-pepper noise (Kang, Dhar and Chan, 2017, section 4.2)."""
