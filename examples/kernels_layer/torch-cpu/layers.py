import torch


class RMSNorm(torch.nn.Module):
    """A layer has only a `forward`, which reads the attributes of the module that it stands in for."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)
