"""How activations become stored codes, and back: a frame gives them coordinates, and an encoding rounds those."""

from actcache.encodings.codes import ENCODINGS, Encoder, Encoding, coordinates_of
from actcache.encodings.frame import Frame, deviation_of, signs_of

__all__ = ["ENCODINGS", "Encoder", "Encoding", "Frame", "coordinates_of", "deviation_of", "signs_of"]
