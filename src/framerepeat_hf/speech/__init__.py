"""Transcription of a video's speech, and the similarity of cues to a question."""
