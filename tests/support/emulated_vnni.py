"""The AVX-512 form of the kernels with its two special instructions spelled out, so that any processor can run it."""

from longdraft.runtime.backends.cpu.isa import Avx512Vnni, Isa


class EmulatedVnni(Isa):
    name = "vnni-emulated"
    tokens, signed_from = Avx512Vnni.tokens, Avx512Vnni.signed_from
    panels, panel_tokens = Avx512Vnni.panels, Avx512Vnni.panel_tokens
    longest_word_table = Avx512Vnni.longest_word_table

    def _dot(self, total, codes, x):
        for shift in (0, 8, 16, 24):  # vpdpbusd multiplies unsigned bytes by signed ones
            total += (codes >> shift & 255) * (x << 24 - shift).shift_signed(24)
        return total


EMULATED_VNNI = EmulatedVnni()
