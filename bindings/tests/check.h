#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tensile.h>

#define CHECK(condition)                                                                           \
  if (!(condition)) {                                                                              \
    printf("line %d: %s (%s)\n", __LINE__, #condition, tensile_last_error());                      \
    exit(1);                                                                                       \
  }
// Zero is success for HIP too.
#define OK(call) CHECK((call) == 0)
#define FAILS(call, cause) CHECK((call) != TENSILE_STATUS_OK && strstr(tensile_last_error(), cause))
