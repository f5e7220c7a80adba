// RUN: tensile-opt %s --tensile-import --chipset=gfx942 --split-input-file --verify-diagnostics

// Every unsupported op is reported, and the ops that use their results are not.
func.func private @external(%x: tensor<8xf32>) -> tensor<8xf32>
func.func @several_errors(%a: tensor<8xf32>, %n: tensor<index>, %stop: i1) -> (tensor<8xf32>, tensor<?xf32>, f32) {
  // expected-error @below {{'func.call' calls @external, which has no body}}
  %x = func.call @external(%a) : (tensor<8xf32>) -> tensor<8xf32>
  %y = math.exp %x : tensor<8xf32>
  %size = tensor.extract %n[] : tensor<index>
  // expected-error @below {{'tensor.extract_slice' has a size, offset or bound that depends on tensor data}}
  %head = tensor.extract_slice %a[0] [%size] [1] : tensor<8xf32> to tensor<?xf32>
  %zero = arith.constant 0.0 : f32
  // expected-error @below {{'scf.while' is not a scalar op that kernels support}}
  %z = scf.while (%value = %zero) : (f32) -> f32 {
    scf.condition(%stop) %value : f32
  } do {
  ^bb0(%value: f32):
    scf.yield %value : f32
  }
  return %y, %head, %z : tensor<8xf32>, tensor<?xf32>, f32
}

// -----

// expected-error @below {{f80}}
func.func @unsupported_type(%a: tensor<8xf80>) -> tensor<8xf80> {
  return %a : tensor<8xf80>
}

// -----

func.func @slice_out_of_bounds(%a: tensor<8xf32>) -> tensor<4xf32> {
  %offset = arith.constant 6 : index
  // expected-error @below {{has a slice that is out of bounds on axis 0}}
  %x = tensor.extract_slice %a[%offset] [4] [1] : tensor<8xf32> to tensor<4xf32>
  return %x : tensor<4xf32>
}
