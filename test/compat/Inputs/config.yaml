GlobalParameters:
  NumElementsToValidate: -1
BenchmarkProblems:
  - - {OperationType: GEMM, DataType: s, TransposeA: False, TransposeB: False, Batched: True}
    - ForkParameters:
        - ThreadTile: [[2, 2], [4, 4]]
        - DepthU: [16]
        - StaggerU: [0, 32]
      BenchmarkFinalParameters:
        - ProblemSizes:
            - Exact: [64, 64, 1, 64]
            - Exact: [2048, 2048, 1, 64]
LibraryLogic: {ScheduleName: mine, ArchitectureName: gfx1100}
LibraryClient:
