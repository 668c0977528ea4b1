"""Running the GPU executors' real output where there is no GPU."""

from sferic.executors.gpu.tiling import Hardware

H100 = Hardware("H100", capability=90, processors=132)


class OnHost:
    """Mixed into a GPU executor, to make it claim CPU tensors and plan as for an H100."""

    device_type = "cpu"

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.launched = []

    def unavailable(self):
        return None

    def hardware(self, device):
        return H100
