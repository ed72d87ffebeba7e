"""What the hardware is: card, link and engine profiles, and the fleet file."""
