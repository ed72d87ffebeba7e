"""Output in each of nvidia-smi's formats, for machines that the tests make up."""

import json

from typer.testing import CliRunner

from mixfleet.api.cli.app import app

UUIDS = [f"GPU-0000000{index}-aaaa-bbbb-cccc-0123456789ab" for index in range(2)]

# One machine in three formats: an L40S, and an RTX 3090 in a narrow slot that idles at Gen 1.
QUERY = f"""\
index, name, uuid, memory.used [MiB], memory.total [MiB], memory.reserved [MiB], \
pcie.link.gen.current, pcie.link.gen.max, pcie.link.width.max, mig.mode.current
0, NVIDIA L40S, {UUIDS[0]}, 3 MiB, 46068 MiB, 600 MiB, 4, 4, 16, [N/A]
1, NVIDIA GeForce RTX 3090, {UUIDS[1]}, 9 MiB, 24576 MiB, 320 MiB, 1, 3, 4, [N/A]
"""
LISTING = f"""\
GPU 0: NVIDIA L40S (UUID: {UUIDS[0]})
GPU 1: NVIDIA GeForce RTX 3090 (UUID: {UUIDS[1]})
"""


def _gpu(name, uuid, minor, total, reserved, generation, lanes):
    return f"""\
  <gpu id="00000000:0{minor}:00.0">
    <product_name>{name}</product_name>
    <mig_mode><current_mig>N/A</current_mig></mig_mode>
    <mig_devices>None</mig_devices>
    <uuid>{uuid}</uuid>
    <minor_number>{minor}</minor_number>
    <pci><pci_gpu_link_info>
      <pcie_gen>
        <max_link_gen>{generation}</max_link_gen><current_link_gen>1</current_link_gen>
      </pcie_gen>
      <link_widths><max_link_width>{lanes}x</max_link_width></link_widths>
    </pci_gpu_link_info></pci>
    <fb_memory_usage>
      <total>{total} MiB</total><reserved>{reserved} MiB</reserved><used>3 MiB</used>
    </fb_memory_usage>
    <bar1_memory_usage><total>256 MiB</total></bar1_memory_usage>
  </gpu>
"""


REPORT = f"""\
<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
<nvidia_smi_log>
  <attached_gpus>2</attached_gpus>
{_gpu("NVIDIA L40S", UUIDS[0], 1, 46068, 600, 4, 16)}\
{_gpu("NVIDIA GeForce RTX 3090", UUIDS[1], 0, 24576, 320, 3, 4)}\
</nvidia_smi_log>
"""


def paths(count, otherwise, **groups):
    """`NV4=["01", "23"]` joins cards 0 and 1, and 2 and 3. The first to join a pair wins."""

    def path(one, other):
        both = {str(one), str(other)}
        found = (name for name, sets in groups.items() if any(both <= set(s) for s in sets))
        return "X" if one == other else next(found, otherwise)

    return tuple(tuple(path(one, other) for other in range(count)) for one in range(count))


def topology(matrix):
    names = [f"GPU{index}" for index in range(len(matrix))]
    header = "\t".join([*names, "NIC0", "CPU Affinity", "NUMA Affinity", "GPU NUMA ID"])
    rows = [
        "\t".join([name, *(f"{cell:^3}" for cell in row), "SYS", "0-15,32-47", "0", "", "N/A"])
        for name, row in zip(names, matrix, strict=True)
    ]
    nic = "\t".join(["NIC0", *["SYS"] * len(names), " X "])
    legend = "\nLegend:\n\n  X    = Self\n  NV#  = A bonded set of # NVLinks\n\n  NIC0: mlx5_0\n"
    return "\n".join([f"\t\x1b[4m{header}\x1b[0m", *rows, nic, legend])


def saved(folder, *texts):
    files = [folder / f"box{index or ''}.txt" for index in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return files


def probe(*arguments):
    """The command's JSON. Its errors are raised."""
    arguments = ["probe", *map(str, arguments), "--json"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)
