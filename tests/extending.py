"""Libraries for a converter to load, and a converter that has them."""

import copy
import shutil
import subprocess
from pathlib import Path

from modelkiln.sandbox.libraries import Libraries
from tests.conftest import missing
from tests.running import ROOT

SOFT_CLIP = ROOT / "examples/plugins/soft_clip.py"

# TensorRT's headers come with no wheel. These classes have only the virtual functions that are
# called before a V2 plugin is refused, at the places where TensorRT looks for them.
V2_PLUGIN = """
struct Info { char const* kind; int major, minor; };
struct Fields { int count; void const* fields; };
#define SLOT(name) virtual void name() {}
#define UNUSED(name) SLOT(name##0) SLOT(name##1) SLOT(name##2) SLOT(name##3)
struct Plugin {
    virtual int kind_and_release() { return KIND << 24 | 100300; }
    UNUSED(a) UNUSED(b) UNUSED(c) UNUSED(d)
    virtual ~Plugin() {}
};
struct Creator {
    virtual int language() { return 0; }
    virtual Info info() { return {"PLUGIN CREATOR_V1", 1, 0}; }
    virtual ~Creator() {}
    virtual char const* name() { return "Tally"; }
    virtual char const* version() { return "1"; }
    virtual Fields const* fields() { static Fields none{0, nullptr}; return &none; }
    virtual Plugin* create(char const*, Fields const*) { return new Plugin; }
    virtual Plugin* restore(char const*, void const*, unsigned long) { return nullptr; }
    virtual void set_space(char const*) {}
    virtual char const* space() { return ""; }
};
extern "C" void setLoggerFinder(void*) {}
extern "C" Creator* const* getCreators(int& count) {
    static Creator* const all[] = {new Creator};
    count = 1;
    return all;
}
"""
STATIC, DYNAMIC = 1, 3
ABORTS = """#include <cstdio>
#include <cstdlib>
static int start = (std::puts("no licence found"), std::abort(), 0);
"""


def compiled(source, path, *flags):
    if not shutil.which("g++"):
        missing("g++", "apt-get install g++")
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-x", "none", *flags, "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return Path(path)


def v2_plugin(path, kind):
    return compiled(V2_PLUGIN, path, f"-DKIND={kind}")


def having(converter, *plugins):
    """It shares the other's warm parent, which is what takes long to start."""
    twin = copy.copy(converter)
    twin._libraries = Libraries(plugins)
    return twin


def _with(make):
    def convert(converter, folder, spec):
        return having(converter, make(folder)).convert(folder / "model.pt", folder / "out", spec)

    return convert


def _cut_short(folder):
    (folder / "libacme.so").write_bytes(b"\x7fELF")
    return folder / "libacme.so"


def _one_hot(folder):
    (folder / "one_hot.py").write_text(SOFT_CLIP.read_text().replace('"soft_clip"', '"OneHot"'))
    return folder / "one_hot.py"


with_a_plugin_for_one_hot = _with(_one_hot)
with_a_static_plugin = _with(lambda folder: v2_plugin(folder / "libtally.so", STATIC))
with_a_broken_library = _with(_cut_short)
with_the_example_plugin = _with(lambda folder: SOFT_CLIP)
