include(GNUInstallDirs)

# The programs find each other by these relative paths, so the tree may be moved.
install(TARGETS ballast DESTINATION bin)
foreach(program ballast-rank ballast-helper ballast-parquet)
  if(TARGET ${program})
    install(TARGETS ${program} DESTINATION libexec/ballast)
    set_property(TARGET ${program} PROPERTY INSTALL_RPATH "$ORIGIN/../../lib" ${CMAKE_INSTALL_RPATH})
  endif()
endforeach()
set_property(TARGET ballast PROPERTY INSTALL_RPATH "$ORIGIN/../lib" ${CMAKE_INSTALL_RPATH})

install(FILES launcher/completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions RENAME ballast)
install(DIRECTORY configs docs DESTINATION ${CMAKE_INSTALL_DATADIR}/ballast)
install(DIRECTORY slurm/examples DESTINATION ${CMAKE_INSTALL_DATADIR}/ballast/slurm)
install(FILES README.md LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/ballast)
