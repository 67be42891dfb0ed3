"""Where each record of a sequence lives: the layout, which is pure arithmetic, and the device arena."""
