"""Rebuild demo.mp4 from photos that scikit-image ships. Needs `pip install scikit-image`."""

from pathlib import Path

import av
from PIL import Image, ImageOps
from skimage import data

FPS, SIZE = 10, (448, 336)
SCENES = [(data.rocket, 2), (data.astronaut, 2), (data.chelsea, 1), (data.coffee, 3)]

with av.open(str(Path(__file__).with_name("demo.mp4")), "w") as container:
    stream = container.add_stream("libx264", FPS, options={"crf": "24"})
    stream.codec_context.width, stream.codec_context.height = SIZE
    for load_photo, seconds in SCENES:
        image = ImageOps.fit(Image.fromarray(load_photo()), SIZE, centering=(0.5, 0.1))
        width, height = SIZE
        for step in range(seconds * FPS):
            zoom = step / 400
            box = width * zoom, height * zoom, width * (1 - zoom), height * (1 - zoom)
            container.mux(stream.encode(av.VideoFrame.from_image(image.resize(SIZE, box=box))))
    container.mux(stream.encode())
