// RUN: tensile-opt %s --tensile-legalize --chipset=gfx942 | FileCheck %s --check-prefix=GFX9
// RUN: tensile-opt %s --tensile-legalize --chipset=gfx1100 | FileCheck %s --check-prefix=GFX11
// RUN: tensile-opt %s --tensile-legalize --chipset=gfx1201 | FileCheck %s --check-prefix=GFX12

func.func @loads_and_stores() {
  // GFX9: amdgpu.memory_counter_wait load(1) ds(63){{$}}
  // GFX11: llvm.inline_asm has_side_effects "s_waitcnt_vscnt null, 1"
  // GFX11-NEXT: amdgpu.memory_counter_wait load(2) ds(63){{$}}
  // GFX12: amdgpu.memory_counter_wait load(2) store(1) ds(63){{$}}
  amdgpu.memory_counter_wait load(2) store(1) ds(64) tensor(0)
  return
}
