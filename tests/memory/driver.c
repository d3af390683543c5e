// CUDA's virtual memory calls on the host, declared by the real cuda.h. Unmapped memory faults, new memory is
// NaN, and a call that the driver would refuse, or that would harm a running kernel, counts as a misuse.
#include <cuda.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { UNIT = 1 << 14, MOST = 1024 };
typedef struct { size_t size; int references; } Allocation;
typedef struct { CUdeviceptr start; size_t size; Allocation* mapped; } Range;

long held, peak, reserved, capacity = 1L << 40, misuses, busy_streams, refusal;
char refused[64];
static Range ranges[MOST];
static _Thread_local int has_context;

void set_context(int present) { has_context = present; }

#define REQUIRE(condition) if (!(condition)) return ++misuses, CUDA_ERROR_INVALID_VALUE
#define ENTER REQUIRE(has_context); if (!strcmp(refused, __func__)) return refusal

static int is_ours(CUmemLocation at) { return at.type == CU_MEM_LOCATION_TYPE_DEVICE && at.id == 0; }

static int is_plain(const CUmemAllocationProp* given) {
  CUmemAllocationProp plain;
  memset(&plain, 0, sizeof plain);
  plain.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  plain.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  return !memcmp(given, &plain, sizeof plain);
}

static Range* find(CUdeviceptr start, size_t size) {
  for (Range* range = ranges; range < ranges + MOST; ++range)
    if (range->start == start && range->size == size) return range;
  return NULL;
}

static void* blank(CUdeviceptr start, size_t size) {
  return mmap((void*)start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | (start ? MAP_FIXED : 0), -1, 0);
}

static void drop(Allocation* allocation) {
  if (--allocation->references) return;
  held -= allocation->size;
  free(allocation);
}

CUresult cuMemGetAllocationGranularity(size_t* unit, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags option) {
  ENTER;
  REQUIRE(is_plain(properties) && option == CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  *unit = UNIT;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  ENTER;
  Range* range = find(0, 0);
  REQUIRE(range && size && size % UNIT == 0 && alignment == UNIT && !hint && !flags);
  *range = (Range){*start = (CUdeviceptr)blank(0, size), size, NULL};
  reserved += size;
  return CUDA_SUCCESS;
}

// The addresses stay blocked, so that a later range cannot get them by luck.
CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  ENTER;
  Range* range = find(start, size);
  REQUIRE(range && start && !range->mapped);
  *range = (Range){0};
  reserved -= size;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* properties,
                     unsigned long long flags) {
  ENTER;
  REQUIRE(size && size % UNIT == 0 && is_plain(properties) && !flags);
  if (held + (long)size > capacity) return CUDA_ERROR_OUT_OF_MEMORY;
  Allocation* allocation = malloc(sizeof *allocation);
  *allocation = (Allocation){size, 1};
  *handle = (CUmemGenericAllocationHandle)allocation;
  if ((held += size) > peak) peak = held;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  ENTER;
  drop((Allocation*)handle);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  ENTER;
  Range* range = find(start, size);
  REQUIRE(range && !range->mapped && ((Allocation*)handle)->size == size && !offset && !flags);
  range->mapped = (Allocation*)handle;
  ++range->mapped->references;
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc* access, size_t count) {
  ENTER;
  Range* range = find(start, size);
  REQUIRE(range && range->mapped && count == 1 && is_ours(access->location));
  REQUIRE(access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  mprotect((void*)start, size, PROT_READ | PROT_WRITE);
  memset((void*)start, 0xff, size);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  ENTER;
  Range* range = find(start, size);
  REQUIRE(range && range->mapped && !busy_streams);
  blank(start, size);
  drop(range->mapped);
  range->mapped = NULL;
  return CUDA_SUCCESS;
}
