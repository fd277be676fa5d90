"""One experiment of a study file. docs/studies.md explains each key."""

from dataclasses import asdict
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from actcache import UserError
from actcache.settings import SITES, Names, check_choice, check_positive
from pipeline.baselines.settings import Ciphers, Classifier
from pipeline.schema import TomlTable, as_tuple, check_name, field_names, table_for
from probes.calibration import CalibrateSettings
from probes.training import FitSettings

# An experiment has the settings of `probes fit` and `probes calibrate` among its own keys.
FIT_KEYS = field_names(FitSettings)
CALIBRATION_KEYS = [key for key in field_names(CalibrateSettings) if key not in [*FIT_KEYS, "device"]]

TestSets = Annotated[tuple[str, ...], BeforeValidator(as_tuple)]


class Subset(TomlTable):
    """Some of the training rows."""

    where: dict[str, Any] = Field(default_factory=dict)
    size: int | str | None = None  # a number of rows, or the name of the subset to match

    def check(self) -> None:
        if isinstance(self.size, int):
            check_positive(size=self.size)


class Experiment(TomlTable):
    train: tuple[str, ...]
    test: tuple[str, ...]
    val: tuple[str, ...] = ()
    positives: str | None = None
    calibrate: tuple[str, ...] = ()
    models: tuple[str, ...] = ()  # all if not given
    subsets: dict[str, Subset] = Field(default_factory=dict)
    by: tuple[str, ...] = ()
    domains: dict[str, TestSets] = Field(default_factory=dict)  # to average
    classifier: Classifier | None = None
    ciphers: Ciphers | None = None
    fit: Annotated[FitSettings, table_for(FitSettings)]
    calibration: Annotated[CalibrateSettings, table_for(CalibrateSettings)]

    @classmethod
    def keys(cls) -> list[str]:
        own = [name for name in cls.model_fields if name not in ("fit", "calibration")]
        return [*own, *FIT_KEYS, *CALIBRATION_KEYS]

    @classmethod
    def arranged(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        table: dict[str, Any] = {"fit": {}, "calibration": {}}
        for key, value in given.items():
            check_choice("key", key, cls.keys())
            if key in FIT_KEYS:
                table["fit"][key] = value
            elif key in CALIBRATION_KEYS:
                table["calibration"][key] = value
            else:
                table[key] = value
        return table

    def check(self) -> None:
        if not (self.train and self.test):
            raise UserError("train and test must each name at least one dataset.")
        for key in ("train", "val", "test", "calibrate"):
            names = getattr(self, key)
            if len(set(names)) < len(names):
                raise UserError(f"{key} names {max(names, key=names.count)} twice. Name it once.")
        for members in self.domains.values():
            for name in members:
                check_choice("test set", name, self.test)
        self._check_subsets()
        if self.classifier and self.classifier.cascade and not self.val:
            raise UserError("A cascade chooses its band on validation data. Give val.")
        if self.classifier and self.classifier.cascade and self.fit.categories:
            raise UserError("The classifier answers one question, so its cascade cannot go with categories.")

    def _check_subsets(self) -> None:
        matchable = [name for name, subset in self.subsets.items() if not isinstance(subset.size, str)]
        for name, subset in self.subsets.items():
            check_name("subset", name)
            if isinstance(subset.size, str):
                check_choice("subset to match", subset.size, matchable)

    @property
    def sites(self) -> Names:
        return self.fit.sites or SITES

    @property
    def scored(self) -> list[str]:
        """The test sets, and the lender of positives."""
        if self.positives is None or self.positives in self.test:
            return list(self.test)
        return [*self.test, self.positives]

    @property
    def datasets(self) -> list[str]:
        """Every dataset that the experiment names."""
        teaching = [self.ciphers.teach] if self.ciphers else []
        return list(dict.fromkeys([*self.train, *self.val, *self.calibrate, *self.scored, *teaching]))

    @property
    def judges_prompts_only(self) -> bool:
        """`prompts_only` belongs to a threshold, so it holds only where one is set."""
        return bool(self.calibrate) and self.calibration.prompts_only

    @property
    def calibration_settings(self) -> dict[str, Any]:
        return {key: getattr(self.calibration, key) for key in CALIBRATION_KEYS}

    def described(self) -> dict[str, Any]:
        """Every setting, under its key in the file."""
        return self.model_dump(exclude={"fit", "calibration"}) | asdict(self.fit) | self.calibration_settings
