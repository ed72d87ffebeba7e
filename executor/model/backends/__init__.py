"""The kernels for each kind of card, behind one interface."""
