"""A diffusion model's cumulative alphas were cast to float16 along with its weights, though the sampler works out its
sigmas from them in float32, so the noise levels moved: AUTOMATIC1111/stable-diffusion-webui#14071."""

import torch


class Denoiser(torch.nn.Module):
    def __init__(self, betas):
        super().__init__()
        self.register_buffer("kept", (1 - betas).cumprod(0))

    def sigmas(self):
        kept = self.kept.float()
        return ((1 - kept) / kept).sqrt()


def inputs():
    betas = torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2
    return betas, torch.expm1(-torch.log1p(-betas.double()).cumsum(0)).sqrt().float()


def test_bug_schedule_follows_weights():
    betas, expected = inputs()
    torch.testing.assert_close(Denoiser(betas).half().sigmas(), expected, rtol=1e-3, atol=1e-4)


def test_rounding_schedule_kept_in_float():
    betas, expected = inputs()
    model = Denoiser(betas)
    kept = model.kept
    model.half().kept = kept
    torch.testing.assert_close(model.sigmas(), expected, rtol=1e-7, atol=1e-7)
