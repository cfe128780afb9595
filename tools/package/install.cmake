# What `cmake --install` gives. The layout is fixed, since programs find the library by it.
include(CMakePackageConfigHelpers)

set(installed solder solder_library)
foreach(module solder_cuda solder_mpi)
  if(TARGET ${module})
    list(APPEND installed ${module})
  endif()
endforeach()
set_target_properties(${installed} PROPERTIES INSTALL_RPATH $ORIGIN/../lib INSTALL_RPATH_USE_LINK_PATH ON)
list(REMOVE_ITEM installed solder_library)
install(TARGETS ${installed} RUNTIME DESTINATION bin COMPONENT runtime LIBRARY DESTINATION lib COMPONENT runtime)
install(TARGETS solder_judge RUNTIME DESTINATION lib COMPONENT runtime)
install(TARGETS solder_library EXPORT solder LIBRARY DESTINATION lib COMPONENT runtime INCLUDES DESTINATION include)
install(DIRECTORY ir/include/ passes/include/ runtime/include/ DESTINATION include)
foreach(header adamw device kernel random)
  install(FILES kernels/include/solder/kernels/${header}.h DESTINATION include/solder/kernels)
endforeach()

install(EXPORT solder NAMESPACE solder:: FILE solder-config.cmake DESTINATION lib/cmake/solder)
write_basic_package_version_file(solder-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/solder-config-version.cmake DESTINATION lib/cmake/solder)

# In a wheel, the prefix is the Python package's folder.
if(TARGET solder_python)
  set_target_properties(solder_python PROPERTIES INSTALL_RPATH $ORIGIN/lib)
  install(TARGETS solder_python DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
endif()
