"""How activations become stored codes, and back: a frame gives them coordinates, and an encoding rounds those."""

from actcache.encodings.codes import ENCODINGS, Encoding, Statistics, decode
from actcache.encodings.frame import Frame, signs_of

__all__ = ["ENCODINGS", "Encoding", "Frame", "Statistics", "decode", "signs_of"]
