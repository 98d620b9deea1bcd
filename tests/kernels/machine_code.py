"""A check of what ptxas makes of the fp8 casts, which it has miscompiled."""

import re
import subprocess
import tempfile

UNKNOWN = [None] * 4


def instructions(cubin):
    from triton import knobs

    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", file.name], text=True).replace(".reuse", "")
    found = re.findall(r"/\*\w+\*/\s+(?:@!?U?P\d\s+)?(\S+) ([^;]*?) *;", text)
    return [(name, operands.split(", ")) for name, operands in found]


def garbles_fp8(kernel):
    """Whether a single byte that it stores in shared memory comes from no conversion, or is stored twice."""
    if "st.shared.b8" not in kernel.assembly.replace("::cta", ""):
        return False
    registers, stored = {}, []  # A register is its four bytes, each named by the conversion that made it.
    for line, (name, (target, *operands)) in enumerate(instructions(kernel.cubin)):
        inputs = [registers.get(operand, UNKNOWN) for operand in operands]
        if name.startswith("STS.U8"):
            stored.append(inputs[0][0])
        elif re.match("F2FP.*E[45]M[32]", name):
            registers[target] = [(line, 0), (line, 1), *inputs[2][:2]]
        elif name == "PRMT" and operands[1].startswith("0x"):
            registers[target] = [(inputs[0] + inputs[2])[int(operands[1], 16) >> 4 * i & 7] for i in range(4)]
        elif re.match("SHF.R.[US]32.HI", name) and operands[1].startswith("0x"):
            registers[target] = (inputs[2] + UNKNOWN)[int(operands[1], 16) // 8 :][:4]
        elif name.startswith("LOP3") and operands[1:4:2] == ["0xffff", "0xc0"]:
            registers[target] = [*inputs[0][:2], None, None]
        elif name.startswith(("MOV", "IMAD.MOV")):
            registers[target] = inputs[-1]
        else:
            registers.pop(target, None)
    return len(set(stored) - {None}) < len(stored)
