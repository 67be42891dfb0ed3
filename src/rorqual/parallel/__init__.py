"""Several ranks: where each stands, their groups and collectives, and how tokens are dealt out."""
