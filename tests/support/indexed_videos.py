"""Frames that encode their index in their pixels, and videos of such frames."""

import av
import numpy as np

ROWS, COLUMNS = 4, 5
# Only the top left corner is white, which identifies a frame that is not upright.
CORNERS = {0: True, 4: False, 15: False, 19: False}
DATA_CELLS = [cell for cell in range(ROWS * COLUMNS) if cell not in CORNERS]
CHECK_BITS = 6


def _encode_index(index):
    word = index << CHECK_BITS | (index * 37 + 11) % 61
    cells = np.zeros(ROWS * COLUMNS, dtype=bool)
    cells[list(CORNERS)] = list(CORNERS.values())
    cells[DATA_CELLS] = [word >> bit & 1 for bit in range(len(DATA_CELLS))]
    return cells


def draw_frame(index, width=160, height=96):
    """Return an RGB frame (height, width, 3) of black and white blocks: 10 bits of index and a checksum."""
    grid = _encode_index(index).reshape(ROWS, COLUMNS).astype(np.uint8) * np.uint8(255)
    rows, columns = np.arange(height) * ROWS // height, np.arange(width) * COLUMNS // width
    return np.repeat(grid[rows][:, columns, None], 3, axis=2)


def read_indices(frames):
    """Return the index encoded in each frame of (T, 3, H, W), or None where it is unreadable or not upright."""
    indices = []
    for frame in np.asarray(frames):
        center_rows = ((np.arange(ROWS) + 0.5) * frame.shape[1] / ROWS).astype(int)
        center_columns = ((np.arange(COLUMNS) + 0.5) * frame.shape[2] / COLUMNS).astype(int)
        levels = frame[:, center_rows][:, :, center_columns].mean(0).ravel()
        cells = levels > 127
        index = sum(int(cells[cell]) << bit for bit, cell in enumerate(DATA_CELLS)) >> CHECK_BITS
        is_readable = not np.any((levels > 80) & (levels < 175)) and np.array_equal(cells, _encode_index(index))
        indices.append(index if is_readable else None)
    return indices


def write_indexed_video(path, indices, fps=10, size=(160, 96)):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", fps, options={"g": "20", "sc_threshold": "0", "crf": "18"})
        stream.codec_context.width, stream.codec_context.height = size
        for index in indices:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(draw_frame(index, *size))))
        container.mux(stream.encode())
    return str(path)
