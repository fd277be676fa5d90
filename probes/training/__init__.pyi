from .averaging import average_seeds as average_seeds
from .fitting import fit as fit
from .making import check_resources as check_resources, make_probes as make_probes
from .planning import FitPlan as FitPlan, Wanted as Wanted, plan_fit as plan_fit
from .settings import FitResources as FitResources, FitSettings as FitSettings
from .sweeps import variants_of as variants_of
from .transfer import transfer_rows as transfer_rows
