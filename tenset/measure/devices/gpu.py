"""This machine's first NVIDIA GPU. It runs single kernels."""

from tenset.measure.device import Device
from tenset.measure.devices.cpu import Cpu


class Gpu(Cpu):
    compiler = "tenset.backend.cuda.device"
    timer = "tenset.measure.gpu_timer"
    run_network = Device.run_network
