! Windows from Fortran. BINDING is 77 for mpif.h, 90 for `use mpi` and 2008 for mpi_f08.
#if BINDING == 2008
#define HANDLE(kind) type(kind)
#else
#define HANDLE(kind) integer
#endif
program bindings
  use, intrinsic :: iso_c_binding
#if BINDING == 2008
  use mpi_f08
#elif BINDING == 90
  use mpi
#endif
  implicit none
#if BINDING == 77
  include 'mpif.h'
#endif
  integer, parameter :: aint = MPI_ADDRESS_KIND
  integer :: rank, ranks, next, previous, error, key, i
  HANDLE(MPI_Win) :: win, allocated
  HANDLE(MPI_Datatype) :: row
  HANDLE(MPI_Request) :: requests(2)
  double precision, volatile :: grid(4, 4), line(4), got(4)
  integer, pointer, volatile :: counter(:)
  integer, volatile :: one(1), before(1)
  integer(aint) :: value, address
  logical :: found
#if BINDING == 77
  integer(aint) :: base
#else
  type(c_ptr) :: base
#endif

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  next = mod(rank + 1, ranks)
  previous = mod(rank + ranks - 1, ranks)

  ! Three operations: a row is put, added to and got back.
  grid = 0
  line = [(10 * rank + i, i = 1, 4)]
  call MPI_Win_create(grid, 128_aint, 8, MPI_INFO_NULL, MPI_COMM_WORLD, win, error)
  call MPI_Type_vector(4, 1, 4, MPI_DOUBLE_PRECISION, row, error)
  call MPI_Type_commit(row, error)
  call MPI_Win_fence(0, win, error)
  call MPI_Put(line, 4, MPI_DOUBLE_PRECISION, next, 1_aint, 1, row, win, error)
  call MPI_Win_fence(0, win, error)
  call MPI_Accumulate(line, 4, MPI_DOUBLE_PRECISION, next, 1_aint, 1, row, MPI_SUM, win, error)
  call MPI_Win_fence(MPI_MODE_NOSUCCEED, win, error)
  if (any(grid(2, :) /= [(2 * (10 * previous + i), i = 1, 4)]) .or. any(grid(3, :) /= 0)) stop 1
  call MPI_Win_lock(MPI_LOCK_SHARED, next, 0, win, error)
  requests(1) = MPI_REQUEST_NULL
  call MPI_Rget(got, 4, MPI_DOUBLE_PRECISION, next, 1_aint, 1, row, win, requests(2), error)
  call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, error)
  if (any(got /= 2 * line)) stop 2
  call MPI_Win_unlock(next, win, error)
  call MPI_Type_free(row, error)

  call MPI_Get_address(grid, address, error)
  call expect(MPI_WIN_BASE, address)
  call expect(MPI_WIN_SIZE, 128_aint)
  call expect(MPI_WIN_DISP_UNIT, 8_aint)
  call expect(MPI_WIN_CREATE_FLAVOR, int(MPI_WIN_FLAVOR_CREATE, aint))
  call expect(MPI_WIN_MODEL, int(MPI_WIN_UNIFIED, aint))
  call MPI_Win_create_keyval(MPI_WIN_NULL_COPY_FN, MPI_WIN_NULL_DELETE_FN, key, 0_aint, error)
  call MPI_Win_set_attr(win, key, 1234_aint, error)
  call expect(key, 1234_aint)

  call MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN, error)
  call MPI_Win_unlock(next, win, error)
  if (error /= MPI_ERR_RMA_SYNC) stop 4
  call MPI_Win_free(win, error)

  ! One more operation, on allocated memory.
  call MPI_Win_allocate(4_aint, 4, MPI_INFO_NULL, MPI_COMM_WORLD, base, allocated, error)
  call c_f_pointer(transfer(base, c_null_ptr), counter, [1])
  counter = 0
  one = 1
  call MPI_Barrier(MPI_COMM_WORLD, error)
  call MPI_Win_lock_all(0, allocated, error)
  call MPI_Fetch_and_op(one, before, MPI_INTEGER, 0, 0_aint, MPI_SUM, allocated, error)
  call MPI_Win_flush_all(allocated, error)
  call MPI_Barrier(MPI_COMM_WORLD, error)
  call MPI_Win_sync(allocated, error)
  if (before(1) >= ranks .or. (rank == 0 .and. counter(1) /= ranks)) stop 5
  call MPI_Win_unlock_all(allocated, error)
#if BINDING == 2008
  call MPI_Win_free(allocated)
  call MPI_Finalize()
#else
  call MPI_Win_free(allocated, error)
  call MPI_Finalize(error)
#endif

contains

  subroutine expect(attribute, wanted)
    integer, intent(in) :: attribute
    integer(aint), intent(in) :: wanted
    call MPI_Win_get_attr(win, attribute, value, found, error)
    if (.not. found .or. value /= wanted) stop 3
  end subroutine

end program
