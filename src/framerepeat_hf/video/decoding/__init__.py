"""Frame indexing and decoding of video files with PyAV."""
