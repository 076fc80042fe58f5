from tilewise._tools.inspect import sass


def loops(*lines):
    text = "\n".join(f"   /*{16 * number:04x}*/   {line} ;" for number, line in enumerate(lines))
    return sass.hot_loops(sass.parse(text))


def test_the_hot_loop_is_the_innermost_with_tensor_cores():
    (loop,) = loops(
        "STL [R1], R2",
        "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R3",
        "@!P0 BRA 0x10",
        "HGMMA.64x64x16.F32 R24, gdesc[UR4], R24",
        "@P1 LDL.LU R2, [R1]",
        "BRA.U UP0, 0x10",
        "@P2 BRA 0x0",
        "EXIT",
        "BRA 0x30",
        "BRA 0x90",
    )
    assert loop.mix == {"BRA": 2, "SYNCS": 1, "HGMMA": 1, "LDL": 1}
    assert [instruction.text for instruction in loop.spills] == ["@P1 LDL.LU R2, [R1]"]
    assert loop.tensor_core_instructions == 1


def test_without_tensor_cores_it_is_the_one_with_products():
    (loop,) = loops("LDG.E R0, [R2]", "@P0 BRA 0x0", "FFMA R0, R1, R2, R0", "@P0 BRA 0x20", "EXIT")
    assert loop.instructions[0].address == 0x20
    assert loops("FFMA R0, R1, R2, R0", "EXIT") == []
