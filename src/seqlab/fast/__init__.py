"""Faster forms of what layers/ and models/ define plainly. The tests compare each with its plain form."""
