from .commands import fitting_resources as fitting_resources
from .fitting import Fit as Fit, Resources as Resources, Wanted as Wanted, fit as fit
from .recipes import Recipe as Recipe, sweep as sweep
from .settings import FitSettings as FitSettings
