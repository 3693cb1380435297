"""Supervised fine-tuning of a video model on the inputs that `FrameRepeatProcessor` builds."""
