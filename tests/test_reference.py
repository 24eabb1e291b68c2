"""The density that SMC starts from must be normalised, or every ln Z is off."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from pymc_lensing.sampling.importance_weights import compute_effective_size
from pymc_lensing.sampling.smc.moves import SamplingBudget
from pymc_lensing.sampling.smc.reference import Reference
from pymc_lensing.sampling.smc.student_t import TransformedStudentT
from pymc_lensing.sampling.smc.tempering import run_smc
from pymc_lensing.sampling.smc.transforms import PolynomialShear, Skew


def build_student_t(skew, shear):
    transforms = [
        Skew(1, 0.3, 0.8, np.array([skew])),
        PolynomialShear(np.array([0, 0]), np.zeros(2), np.ones(2), np.array([0, shear])),
        PolynomialShear(np.array([1, 1, 1]), np.zeros(3), np.full(3, 4.0), np.array([-shear, 0])),
    ]
    return TransformedStudentT(np.array([0.2, -0.1]), np.array([[0.5, 0], [0.3, 0.4]]), transforms)


@given(st.floats(-1, 1), st.floats(-0.4, 0.4))
def test_a_transformed_t_is_the_normalised_density_of_its_draws(skew, shear):
    component, axis = build_student_t(skew, shear), np.linspace(-12, 12, 241)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    mass, draws = (
        np.exp(component.compute_logp(grid)) * 0.1**2,
        component.draw_points(4000, np.random.default_rng(0)),
    )
    assert mass.sum() == pytest.approx(1, abs=0.005)
    np.testing.assert_allclose(mass @ np.tanh(grid), np.tanh(draws).mean(axis=0), atol=0.03)
    numeric = [
        (component.compute_logp(draws[:9] + h) - component.compute_logp(draws[:9] - h)) / 2e-6
        for h in 1e-6 * np.eye(2)
    ]
    np.testing.assert_allclose(
        component.compute_logp_and_gradient(draws[:9])[1].T, numeric, atol=1e-5
    )


class CurvedTarget:
    """Two normals, a third that follows their product closely, and the log of an exponential."""

    prior_width = np.ones(4)

    def compute_logp(self, points):
        return self.compute_logp_and_gradient(points)[0]

    def compute_logp_and_gradient(self, points):
        a, b, c, d = points.T
        gap = (c - a * b) / 0.2
        logp = stats.norm.logpdf([a, b, gap]).sum(axis=0) - np.log(0.2) + d - np.exp(d)
        pull = gap / 0.2
        return logp, np.column_stack([pull * b - a, pull * a - b, -pull, 1 - np.exp(d)])


@pytest.mark.parametrize("seed", range(4))
def test_gradients_reveal_a_twist_and_a_skew(seed):
    rng, laplace = (
        np.random.default_rng(seed),
        TransformedStudentT.from_covariance(np.zeros(4), np.diag([1, 1, 0.04, 1])),
    )
    component = laplace.fit_to_gradients(CurvedTarget(), rng)
    draws = component.draw_points(4000, rng)
    log_weights = CurvedTarget().compute_logp(draws) - component.compute_logp(draws)
    assert compute_effective_size(log_weights) > 0.4 * len(draws)
    assert special.logsumexp(log_weights) == pytest.approx(np.log(len(draws)), abs=0.06)


# Near the target's shape but not of it, so that a wrong Jacobian would show.
APPROXIMATE_TRANSFORMS = [
    PolynomialShear(np.array([0, 1]), np.zeros(2), np.ones(2), np.array([0, 0, 0.7, 0])),
    Skew(3, 0.0, 1.0, np.array([-0.6])),
]


@pytest.mark.parametrize(
    ("transforms", "options"),
    [([], {}), ([], {"oversampling_factor": 3.3}), (APPROXIMATE_TRANSFORMS, {"hmc_only": True})],
)
def test_oversampling_or_transformed_moves_bias_neither_the_evidence_nor_the_draws(
    transforms, options
):
    rng = np.random.default_rng(0)
    reference = Reference(
        [TransformedStudentT(np.zeros(4), np.diag([1, 1, 1, 2**0.5]), transforms)], np.ones(1)
    )
    runs = [
        run_smc(CurvedTarget(), reference, SamplingBudget(100, 400, **options), rng)
        for _ in range(60)
    ]
    draws = np.vstack([run.points for run in runs])
    assert draws.shape == (6000, 4)
    assert np.mean(np.exp([run.log_evidence for run in runs])) == pytest.approx(1, abs=0.07)
    np.testing.assert_allclose(np.exp(draws[:, 3]).mean(), 1, atol=0.07)
    np.testing.assert_allclose((draws[:, 2] - draws[:, 0] * draws[:, 1]).std(), 0.2, rtol=0.06)
