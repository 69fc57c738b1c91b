"""An online regression on two variables."""


class OnlineLeastSquares:
    """Fits y = a*u + b*v. The fields are the decayed sums of the samples and their products."""

    def __init__(self) -> None:
        self.sample_count = self.u = self.v = self.y = 0.0
        self.uu = self.uv = self.vv = self.uy = self.vy = 0.0

    def add_sample(self, u: float, v: float, y: float) -> None:
        self.sample_count += 1
        self.u += u
        self.v += v
        self.y += y
        self.uu += u * u
        self.uv += u * v
        self.vv += v * v
        self.uy += u * y
        self.vy += v * y

    def apply_decay(self, factor: float) -> None:
        self.sample_count *= factor
        self.u, self.v, self.y = self.u * factor, self.v * factor, self.y * factor
        self.uu, self.uv, self.vv = self.uu * factor, self.uv * factor, self.vv * factor
        self.uy, self.vy = self.uy * factor, self.vy * factor

    def compute_slope(self) -> float | None:
        """Return a, or None if the samples are too few or collinear."""
        determinant = self.uu * self.vv - self.uv * self.uv
        if self.sample_count < 4 or determinant <= 0.01 * self.uu * self.vv:
            return None
        return (self.uy * self.vv - self.vy * self.uv) / determinant
