"""`rorqual bench forward`, which times one step of the real model runner on an exactly specified batch."""
