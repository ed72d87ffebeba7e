"""The engines that can run a replica, behind one interface."""
