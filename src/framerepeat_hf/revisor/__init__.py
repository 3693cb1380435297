"""REVISOR: inference that reviews a segment before answering, and its training with a decoupled reward."""
