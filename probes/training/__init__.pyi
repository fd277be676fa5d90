from .average import average_seeds as average_seeds
from .config import WIDEST_WHITENED as WIDEST_WHITENED, FitResources as FitResources, FitSettings as FitSettings
from .fit import check_resources as check_resources, make_probes as make_probes, warn_of_shortcuts as warn_of_shortcuts
from .plan import FitPlan as FitPlan, ProbeSpec as ProbeSpec, plan_fit as plan_fit, variants_of as variants_of
from .transfer import transfer_rows as transfer_rows
