from .settings import ExtractSettings as ExtractSettings
