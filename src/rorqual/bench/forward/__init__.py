"""`bench forward`: one step of the real runner, on an exactly specified batch."""
