// A chip converts its own family of formats with instructions, and the other in software.
// DEFINE: %{check} = FileCheck %s --implicit-check-not=rocdl.cvt --implicit-check-not=amdgpu.
// RUN: tensile-opt %s --lower-to-rocdl --chipset=gfx90a | %{check}
// RUN: tensile-opt %s --lower-to-rocdl --chipset=gfx940 | %{check} --check-prefixes=CHECK,FNUZ
// RUN: tensile-opt %s --lower-to-rocdl --chipset=gfx942 | %{check} --check-prefixes=CHECK,FNUZ
// RUN: tensile-opt %s --lower-to-rocdl --chipset=gfx950 | %{check} --check-prefixes=CHECK,OCP
// RUN: tensile-opt %s --lower-to-rocdl --chipset=gfx9-4-generic | %{check}
// RUN: tensile-opt %s --lower-to-rocdl --chipset=gfx1100 | %{check}
// RUN: tensile-opt %s --lower-to-rocdl --chipset=gfx1201 | %{check} --check-prefixes=CHECK,OCP

// CHECK-LABEL: @extend_ocp
// OCP: rocdl.cvt.f32.fp8
func.func @extend_ocp(%a: vector<4xf8E4M3FN>) -> f32 {
  %x = amdgpu.ext_packed_fp8 %a[0] : vector<4xf8E4M3FN> to f32
  return %x : f32
}

// CHECK-LABEL: @truncate_fnuz
// FNUZ: rocdl.cvt.pk.fp8.f32
func.func @truncate_fnuz(%x: f32, %y: f32) -> vector<4xf8E4M3FNUZ> {
  %a = amdgpu.packed_trunc_2xfp8 %x, %y into undef[word 0] : f32 to vector<4xf8E4M3FNUZ>
  return %a : vector<4xf8E4M3FNUZ>
}
