"""Every resolution and cut of the search. A deficit is in nats behind the best rival."""

from typing import NamedTuple

import numpy as np


class SearchLevel(NamedTuple):
    max_pixel_count: int
    peak_snr: float  # the noise is raised to keep below it, which smooths the likelihood
    node_count: int
    max_step_count: int
    tolerance: float  # nats
    retained_mode_count: int | None  # None keeps all within MAX_LEVEL_DEFICIT


SEARCH_LEVELS = (
    SearchLevel(800, 25, 100, 25, 0.3, 12),
    SearchLevel(800, 25, 100, 30, 0.1, 5),
    SearchLevel(4000, np.inf, 256, 40, 0.05, None),
)
FINE_PIXEL_COUNT = 10_000  # on which rivals behind a galaxy are ranked
TOLERANCE = 0.05  # nats
STIFF_PRIOR_WEIGHT = 40.0

PILOT_START_COUNT, GUIDED_START_COUNT, GROUP_START_COUNT = 36, 8, 24
# Nodes of a mesh that is adapted to one lens: by default, and to rank rivals with no galaxy or one.
ADAPTED_NODE_COUNT, PLAIN_RANKING_NODE_COUNT, GALAXY_RANKING_NODE_COUNT = 280, 170, 350
NODE_COUNTS = (280, 430, 640)  # coarser meshes often win the evidence, but give too small errors

MAX_LEVEL_DEFICIT = 40.0
MAX_FINAL_DEFICIT = 20.0
# On a regular mesh, whichever is larger. Where no smooth lens fits well, an adapted mesh that copies
# the arcs would win.
MAX_REGULAR_DEFICIT, MAX_REGULAR_DEFICIT_FRACTION = 1000.0, 0.04
# By which a family must beat the pilot lens, as a factor plus nats, to get a mesh of its own.
OWN_GRID_FACTOR, OWN_GRID_NATS = 1.1, 20.0

MIN_REFINEMENT_GAIN_NATS = 2.0  # of a finer mesh; less is within the scatter between meshes
MIN_PEAK_PRIOR_GAIN_NATS = 5.0  # peaks in the prior tend to hold the lens to the pilot's own
MIN_CLUMP_GAIN_NATS = 12.0  # the real model prunes clumps that it does not need
