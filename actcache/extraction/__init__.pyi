from .config import ExtractOptions as ExtractOptions, ExtractSettings as ExtractSettings
