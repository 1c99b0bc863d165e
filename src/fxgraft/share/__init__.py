"""Finding repeated layers, so that each is compiled once."""

from fxgraft.share.pieces import Piece, compile_once, cut_into_pieces
from fxgraft.share.repeats import find_layers

__all__ = ["Piece", "compile_once", "cut_into_pieces", "find_layers"]
