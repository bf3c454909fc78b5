! Coarrays, whose runtime makes allocated windows, and a dynamic one for allocatable components.
program coarrays
  use, intrinsic :: iso_fortran_env
  implicit none
  integer, parameter :: rounds = 20
  type :: bag
    integer, allocatable :: items(:)
  end type
  real(real64), allocatable :: grid(:, :)[:]
  type(bag) :: sack[*]
  type(lock_type) :: guard[*]
  type(event_type) :: ready[*]
  integer(atomic_int_kind) :: counter[*], seen
  integer :: total[*], me, next, previous, i
  integer :: items(3)
  real(real64) :: line(8)

  me = this_image()
  next = mod(me, num_images()) + 1
  previous = mod(me + num_images() - 2, num_images()) + 1
  allocate (grid(8, 8)[*])
  allocate (sack%items(me + 2))
  sack%items = [(100 * me + i, i = 1, me + 2)]
  grid = 0
  total = 0
  call atomic_define(counter, 0)
  sync all

  grid(:, 1)[next] = me
  grid(3, 2:8:2)[next] = -me
  sync all
  if (any(grid(:, 1) /= previous) .or. any(grid(3, 2:8:2) /= -previous)) error stop 1
  if (count(grid /= 0) /= 12) error stop 2
  line = grid(3, :)[next]
  if (any(line /= [me, -me, 0, -me, 0, -me, 0, -me])) error stop 3

  items = sack[next]%items(1:3)
  if (any(items /= [(100 * next + i, i = 1, 3)])) error stop 4

  do i = 1, rounds
    call atomic_add(counter[1], 1)
    lock (guard[1])
    total[1] = total[1] + 1
    unlock (guard[1])
  end do
  event post (ready[next])
  event wait (ready)
  sync all
  call atomic_ref(seen, counter[1])
  if (seen /= rounds * num_images() .or. total[1] /= seen) error stop 5
  sync all
  deallocate (grid)
  if (me == 1) print '(a)', 'passed'
end program
