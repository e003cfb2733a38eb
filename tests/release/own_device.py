"""A caller's own device, as commit 14ec9af asked for one. Never give it a new member."""

from fusion.runtime.devices import open_device
from fusion.runtime.devices.protocol import Call, Launches, Memory


class OwnCompiler:
    def __init__(self, inner):
        self.identity, self.source, self.compile = inner.identity, inner.source, inner.compile


class OwnDevice:
    name = "a caller's own"
    location = (Memory.HOST, 0)

    def __init__(self):
        self._inner = open_device("emulator:gfx1030")
        self.target, self.compiler = self._inner.target, OwnCompiler(self._inner.compiler)
        self.launched = []

    def stream_handle(self):
        return None

    def load(self, kernel, code):
        return self._inner.load(kernel, code)

    def allocate(self, nbytes):
        return self._inner.allocate(nbytes)

    def free(self, address):
        self._inner.free(address)

    def upload(self, address, array):
        self._inner.upload(address, array)

    def download(self, array, address):
        self._inner.download(array, address)

    def copy(self, destination, source, nbytes):
        self._inner.copy(destination, source, nbytes)

    def synchronize(self):
        pass

    def launch(self, call):
        kernel = call.kernel
        self.launched.append(
            (kernel.name, kernel.label, kernel.threads, kernel.lds_bytes, kernel.family.value)
        )
        self._inner.launch(Call(kernel, call.function, call.grid, call.arguments, call.regions))

    def record(self, calls):
        return Launches(self.launch, tuple(calls))

    def time(self, enqueue):
        return self._inner.time(enqueue)

    def close(self):
        self._inner.close()
