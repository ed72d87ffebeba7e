"""The parts of a decoder layer, and the sampler."""
