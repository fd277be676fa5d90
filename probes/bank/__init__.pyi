from .scoring import Scores as Scores, score_store as score_store
