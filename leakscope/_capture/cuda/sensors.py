"""The sensors of this package, for the recorder."""

from leakscope._capture.base.sensor import Recording, Sensor
from leakscope._capture.cuda.allocation_stacks import AllocationStackSensor
from leakscope._capture.cuda.devices import DeviceSensor
from leakscope._capture.walk.inventory import InventorySensor


def make(recording: Recording) -> list[Sensor]:
    sensors = [
        DeviceSensor(recording),
        InventorySensor(recording),
        AllocationStackSensor(recording),
    ]
    if recording.options.profile_lines:
        from leakscope._capture.cuda.line_profile import LineSensor

        sensors.append(LineSensor(recording))
    return sensors
