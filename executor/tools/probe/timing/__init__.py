"""The process that times one card. Only this part of the probe imports torch."""
