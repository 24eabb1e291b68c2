"""Workloads D and P for JAXtronomy or Herculens, which share lenstronomy's conventions."""

import sys

import workloads as w

CORNER = -w.PIXEL * (w.SIZE - 1) / 2
GRID = {"ra_at_xy_0": CORNER, "dec_at_xy_0": CORNER, "transform_pix2angle": w.np.eye(2) * w.PIXEL}
PLACE = ["e1", "e2", "center_x", "center_y"]
KEYS = {
    "sie": ["theta_E", *PLACE],
    "pl": ["theta_E", *PLACE, "gamma"],
    "nfw": ["alpha_Rs", *PLACE, "Rs"],
}


def named(keys, values):
    return {key: values[i] for i, key in enumerate(keys)}


def keywords(vector, family):
    lens, shear, sources = w.scene_parts(vector, family)
    masses = [named(KEYS[family], lens), named(["gamma1", "gamma2"], shear)]
    return masses, [named(["amp", "R_sersic", "n_sersic", *PLACE], s) for s in sources]


def jaxtronomy():
    from jaxtronomy.Data.imaging_data import ImageData
    from jaxtronomy.ImSim.image_model import ImageModel
    from jaxtronomy.LensModel.lens_model import LensModel
    from jaxtronomy.LightModel.light_model import LightModel
    from lenstronomy.Data.psf import PSF

    names = {"sie": "SIE", "pl": "EPL", "nfw": "NFW_ELLIPSE_CSE"}

    def deflection(family):
        lens = LensModel([names[family]])
        return lambda v: lens.alpha(w.X, w.Y, [named(KEYS[family], v)])

    def likelihood(family, count, image):
        model = ImageModel(
            ImageData(image, noise_map=w.np.full(image.shape, w.NOISE), **GRID),
            PSF(psf_type="PIXEL", kernel_point_source=w.load("psf")),
            LensModel([names[family], "SHEAR"]),
            LightModel(count * ["SERSIC_ELLIPSE"]),
            kwargs_numerics={"supersampling_factor": 2, "convolution_type": "fft"},
        )

        def evaluate(v):
            out = model.likelihood_data_given_model(*keywords(v, family))
            return out[0] if isinstance(out, tuple) else out

        return evaluate

    return names, deflection, likelihood


def herculens():
    import herculens as h
    from herculens.LightModel.Profiles.sersic import Sersic
    from herculens.MassModel.Profiles import epl, shear, sie

    profiles = {"sie": sie.SIE(), "pl": epl.EPL(no_complex_numbers=False)}

    def deflection(family):
        return lambda v: profiles[family].derivatives(w.X, w.Y, **named(KEYS[family], v))

    def likelihood(family, count, image):
        model = h.LensImage(
            h.PixelGrid(nx=w.SIZE, ny=w.SIZE, **GRID),
            h.PSF(psf_type="PIXEL", kernel_point_source=w.load("psf")),
            lens_mass_model_class=h.MassModel([profiles[family], shear.Shear()]),
            source_model_class=h.LightModel(
                [Sersic(radius_major_axis=False) for _ in range(count)]
            ),
            kwargs_numerics={"supersampling_factor": 2, "convolution_type": "jax_scipy_fft"},
        )
        return lambda v: -(((model.model(*keywords(v, family)) - image) / w.NOISE) ** 2).sum() / 2

    return profiles, deflection, likelihood


families, deflection, likelihood = {"jaxtronomy": jaxtronomy, "herculens": herculens}[sys.argv[2]]()
for family in families if w.wanted("D") else []:
    w.clock_jax(f"D {family}", deflection(family), w.np.array(w.LENS + w.SHAPES[family]))
for family, count in w.SCENES if w.wanted("P") else []:
    function = likelihood(family, count, w.load(f"{family}{count}"))
    w.clock_jax(f"P {family} {count}", function, w.scene_vector(family, count))
